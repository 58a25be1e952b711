"""Opening a page in Debian's chromium."""

import html
import json
import re
import subprocess

from interfaces.host.programs import find_program

# The page allows no script, so it is measured from a frame around it.
FRAME = """<iframe src="{page}" width="{width}" height="900"></iframe><pre></pre><script>
onload = () => {{
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const box = node => node.getBoundingClientRect();
  const style = node => frames[0].getComputedStyle(node);
  document.querySelector("pre").textContent = JSON.stringify({script});
}}</script>"""


def dom(url, folder, *options):
    """The document once it has loaded. No host name resolves, so chromium calls nobody."""
    command = [
        *(find_program("chromium"), "--headless", "--no-sandbox", "--disable-gpu"),
        *("--disable-background-networking", "--no-proxy-server"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(f"--user-data-dir={folder / 'chromium'}", *options, "--dump-dom", url),
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def measure(page, script, width=1200, dark=False):
    """The value of a JavaScript expression, which may use `page`, `all`, `box` and `style`."""
    frame = page.with_name("frame.html")
    frame.write_text(FRAME.format(page=page.name, width=width, script=script))
    scheme = f"--blink-settings=preferredColorScheme={0 if dark else 1}"
    shown = dom(frame.as_uri(), page.parent, "--allow-file-access-from-files", scheme)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown, re.DOTALL)[1]))
