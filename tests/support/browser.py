"""Headless Chromium without network access."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import pytest

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_DOWNLOAD_TIMEOUT_SECONDS = 30


class Browser:
    """Wraps a Selenium `driver`."""

    def __init__(self, driver):
        self.driver = driver

    def open_page(self, path, width=1280, height=900, theme="light"):
        """Load the file at `path`, and clear the logs of errors and requests."""
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": theme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.get("about:blank")
        self.pop_errors()
        self.pop_requests()
        self.driver.get(path.as_uri())

    def find_element(self, selector):
        return self.driver.find_element("css selector", selector)

    def get_properties(self, selector, name):
        """Return the property `name` of every element that matches `selector`."""
        script = "return [...document.querySelectorAll(arguments[0])].map(element => element[arguments[1]])"
        return self.driver.execute_script(script, selector, name)

    def click_element(self, selector):
        element = self.find_element(selector)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def download_file(self, selector, directory):
        """Click `selector`, and return the path of the file that is downloaded to `directory`."""
        directory.mkdir(exist_ok=True)
        before = set(directory.iterdir())
        self.driver.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(directory)}
        )
        self.click_element(selector)
        deadline = time.monotonic() + _DOWNLOAD_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            new_files = list(set(directory.iterdir()) - before)
            if len(new_files) == 1 and new_files[0].suffix != ".crdownload" and not new_files[0].name.startswith("."):
                return new_files[0]
            time.sleep(0.02)
        pytest.fail(f"{selector} downloaded nothing")

    def has_horizontal_overflow(self):
        return self.get_properties("html", "scrollWidth") > self.get_properties("html", "clientWidth")

    def pop_errors(self):
        """Return the console's warnings and errors since the last call, including Content Security Policy errors."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] in ("WARNING", "SEVERE")]

    def pop_requests(self):
        """Return the URLs requested since the last call, except the page itself and data: or blob: URLs."""
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        urls = (event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent")
        page = self.driver.current_url
        return [url for url in urls if url != page and not url.startswith(("data:", "blob:"))]


@contextmanager
def start_chromium():
    binary, driver_binary = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver_binary):
        fail_or_skip = pytest.fail if os.environ.get("TDA_TEST_BROWSER") == "required" else pytest.skip
        fail_or_skip("chromium and chromedriver are not both on PATH")
    # Given both paths, Selenium does not run its manager, which would download them and send statistics.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*_FLAGS, *["--no-sandbox"] * as_root):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_binary)) as driver:
        yield Browser(driver)
