from tda.cli import run_executable

run_executable()
