import pytest


# Not for the session: while Playwright runs, no other test could start an event loop.
@pytest.fixture(scope="module")
def jupyter(tmp_path_factory):
    pytest.importorskip("playwright")
    import browsers

    if not browsers.find_chromium():
        pytest.skip("needs chromium on PATH")
    with browsers.Jupyter(tmp_path_factory.mktemp("jupyter")) as server:
        yield server
