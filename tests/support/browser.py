"""The system's Chromium, for Playwright."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

_DISABLED_FEATURES = (
    # Each window would start a renderer for its address bar, and each navigation would create a new frame.
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,RenderDocument,"
    # The argument replaces Playwright's own, which disables these. Several would contact other hosts.
    "AimEnabled,AvoidCorsURLLoaderRestartOnRedirect,AvoidUnnecessaryBeforeUnloadCheckSync,"
    "DestroyProfileOnBrowserClose,HttpsFirstBalancedModeAutoEnable,HttpsUpgrades,LensOverlay,MediaRouter,"
    "NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,PreconnectToSearch"
)
_ARGUMENTS = ["--disable-gpu", "--in-process-gpu", f"--disable-features={_DISABLED_FEATURES}"]


@asynccontextmanager
async def launch_browser():
    """Yield a browser. Without Chromium, the test fails in CI and is skipped elsewhere."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH.")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=_ARGUMENTS) as browser,
    ):
        yield browser
