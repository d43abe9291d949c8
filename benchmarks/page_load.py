"""Measure the load time of a report in Chromium, which must be on PATH."""

import argparse
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import LAPTOP_VIEWPORT, launch_chromium

WAIT_FOR_PAINT_SCRIPT = (
    "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a page that si2ca report wrote")
    parser.add_argument("--quick", action="store_true", help="open it once, not three times")
    parser.add_argument("--screenshot", type=Path, help="save its first screen as this PNG file")
    arguments = parser.parse_args()
    load_seconds, switch_seconds = [], []
    with launch_chromium() as browser:
        for _ in range(1 if arguments.quick else 3):
            page = browser.new_page(viewport=LAPTOP_VIEWPORT)
            start = perf_counter()
            page.goto(arguments.file.resolve().as_uri())
            page.evaluate(WAIT_FOR_PAINT_SCRIPT)
            load_seconds.append(perf_counter() - start)
            if arguments.screenshot:
                page.screenshot(path=arguments.screenshot)
            start = perf_counter()
            page.evaluate("[...document.querySelectorAll('.viewer > nav a')].at(-1)?.click()")
            page.evaluate(WAIT_FOR_PAINT_SCRIPT)
            switch_seconds.append(perf_counter() - start)
            page.close()
    megabytes = arguments.file.stat().st_size / 1e6
    print(f"{median(load_seconds):.2f} s to load and paint {megabytes:.1f} MB (target 3 s)")
    print(f"{median(switch_seconds):.2f} s to show another trajectory")


if __name__ == "__main__":
    main()
