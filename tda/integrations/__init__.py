"""Score texts within other libraries' pipelines."""
