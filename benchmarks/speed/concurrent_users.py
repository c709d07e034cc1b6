"""Measure the demo's latency while many simulated users click through it at once.

Each client uses Streamlit's WebSocket protocol and fetches the images as a browser does, but renders nothing, since
real browsers run on other machines. Each client keeps one model and pool, and must receive no image of another pool.
The requests that the Explorer's linked views make in the browser are not simulated.
"""

import asyncio
import json
import random
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import psutil
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from streamlit.proto.Selectbox_pb2 import Selectbox
from websockets.asyncio.client import ClientConnection, connect

from benchmarks.support.command_line import create_parser
from benchmarks.support.dashboard_driver import PAGE_PATHS, DashboardServer, serve_dashboard
from benchmarks.support.processes import get_resident_memory_gb

MODELS = ("cross-entropy", "contrastive")
POOLS = ("unseen-clothes", "digits", "photos")
# The query parameters that a client never changes.
FIXED_QUERY_PARAMETERS = ("model", "pool")
# These pages display images of every set, whichever pool is selected.
PAGES_WITHOUT_POOL = ("data", "audit", "review", "verdicts")
TILE_JSON_PATTERN = re.compile(r'\{"set": [^{}]*"url": [^{}]*\}')

SELECT_BOX_PROBABILITY = 0.6
THINK_TIME_RANGE_SECONDS = (2, 8)
SLOW_CLICK_SECONDS = 2
COMPUTATION_TIMEOUT_SECONDS = 900
# The server loads the network during this delay, as it does while real users arrive.
START_DELAY_SECONDS = 20


@dataclass
class Client:
    """One simulated user's session, and what it has measured."""

    server: DashboardServer
    headers: dict[str, str]
    connection: ClientConnection
    model: str
    pool: str
    page_path: str = "curves"
    select_boxes: list[Selectbox] = field(default_factory=list)
    fetched_urls: set[str] = field(default_factory=set)
    latencies: list[float] = field(default_factory=list)
    errors: set[str] = field(default_factory=set)

    async def click_random_control(self, rng: random.Random) -> float:
        """Change a select box or open another page. Return the seconds until the page and its images have arrived."""
        message = BackMsg()
        if self.select_boxes and rng.random() < SELECT_BOX_PROBABILITY:
            select_box = rng.choice(self.select_boxes)
            option = rng.choice(select_box.options)
            message.rerun_script.widget_states.widgets.add(id=select_box.id, string_value=option)
        else:
            self.page_path = rng.choice([path for path in PAGE_PATHS.values() if path != self.page_path])
        page_name, _, section_query = self.page_path.partition("?")
        message.rerun_script.page_name = page_name
        message.rerun_script.query_string = f"model={self.model}&pool={self.pool}&{section_query}"

        start_time = time.perf_counter()
        await self.connection.send(message.SerializeToString())
        new_urls = await self._receive_page() - self.fetched_urls
        self.fetched_urls |= new_urls
        await asyncio.to_thread(self._fetch_images, new_urls)
        return time.perf_counter() - start_time

    async def _receive_page(self) -> set[str]:
        """Read messages until the script finishes, recording select boxes and errors. Return the image URLs."""
        self.select_boxes = []
        image_urls: set[str] = set()
        while True:
            message = ForwardMsg.FromString(await self.connection.recv(decode=False))
            if message.HasField("script_finished") and message.script_finished == ForwardMsg.FINISHED_SUCCESSFULLY:
                return image_urls
            element = message.delta.new_element
            if element.HasField("selectbox") and element.selectbox.query_param_key not in FIXED_QUERY_PARAMETERS:
                self.select_boxes.append(element.selectbox)
            if "notice error" in element.html.body or element.HasField("exception"):
                self.errors.add(element.html.body or element.exception.message)
            for tile_json in TILE_JSON_PATTERN.findall(element.bidi_component.json):
                tile = json.loads(tile_json)
                image_urls.add(tile["url"])
                if not self.page_path.startswith(PAGES_WITHOUT_POOL) and tile["set"] not in ("train", "id", self.pool):
                    self.errors.add(f"an image of the set {tile['set']} in the pool {self.pool}")

    def _fetch_images(self, relative_urls: set[str]) -> None:
        for relative_url in relative_urls:
            request = Request(self.server.url + relative_url.removeprefix("/"), headers=self.headers)
            with urlopen(request) as response:
                response.read()


async def simulate_user(server: DashboardServer, user_index: int, deadline: float) -> Client:
    """Click at random until `time.perf_counter()` reaches `deadline`, and return the finished client."""
    rng = random.Random(user_index)
    headers = {"Cookie": server.get_owner_cookie()}
    model = MODELS[user_index % len(MODELS)]
    pool = POOLS[user_index % len(POOLS)]
    stream_url = f"ws://127.0.0.1:{server.port}/_stcore/stream"
    async with connect(stream_url, additional_headers=headers, max_size=None, proxy=None) as connection:
        client = Client(server, headers, connection, model, pool)
        while time.perf_counter() < deadline:
            await asyncio.sleep(rng.uniform(*THINK_TIME_RANGE_SECONDS))
            seconds = await client.click_random_control(rng)
            client.latencies.append(seconds)
            if seconds > SLOW_CLICK_SECONDS:
                print(f"{client.page_path or 'overview'}, {pool}: {seconds:.1f} s")
    return client


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system CPU time of `process`."""
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


async def run_load_test(server: DashboardServer, user_count: int, duration_seconds: float) -> None:
    """Simulate `user_count` users for `duration_seconds`, and print the latencies and the server's resource use."""
    process = psutil.Process(server.process.pid)
    deadline = time.perf_counter() + duration_seconds
    initial_cpu_seconds = get_cpu_seconds(process)
    clients = await asyncio.gather(*(simulate_user(server, index, deadline) for index in range(user_count)))

    latencies = np.concatenate([client.latencies for client in clients])
    image_count = sum(len(client.fetched_urls) for client in clients)
    errors = {error for client in clients for error in client.errors}
    cpu_seconds_per_click = (get_cpu_seconds(process) - initial_cpu_seconds) / len(latencies)
    print(f"{len(latencies)} clicks and {image_count} images.")
    print(f"Latency: median {np.median(latencies):.2f} s, maximum {latencies.max():.2f} s.")
    print(f"Server: {cpu_seconds_per_click:.2f} CPU seconds per click, {get_resident_memory_gb(process):.2f} GB.")
    print(f"Errors: {errors or 'none'}")


def main() -> None:
    """Serve the demo, and run the load test once everything is computed."""
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, help="the demo's directory")
    parser.add_argument("--people", type=int, default=20, help="the number of simulated users")
    parser.add_argument("--seconds", type=float, default=120, help="the duration of the test")
    options = parser.parse_args()
    with serve_dashboard(options.directory.resolve(), command="demo") as server:
        server.wait_for_output("Everything is computed", COMPUTATION_TIMEOUT_SECONDS)
        time.sleep(START_DELAY_SECONDS)
        asyncio.run(run_load_test(server, options.people, options.seconds))


if __name__ == "__main__":
    main()
