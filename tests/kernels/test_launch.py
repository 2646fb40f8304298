import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from flux2_te.kernels.launch import compiles_ahead, launch


def test_threads_compile_side_by_side_and_load_in_turn():
    compiling, loading, met = threading.Barrier(2), threading.Barrier(2), []

    class Kernel:
        def run(self, grid, warmup, **_):
            compiling.wait(60)
            met.append("compiling")

        def __getitem__(self, grid):
            return self.load

        def load(self, **_):
            with suppress(threading.BrokenBarrierError):
                loading.wait(0.3)
                met.append("loading")

    with ThreadPoolExecutor(2, initializer=partial(compiles_ahead.set, True)) as pool:
        list(pool.map(launch, [Kernel()] * 2, [(1,)] * 2))
    assert met == ["compiling"] * 2
