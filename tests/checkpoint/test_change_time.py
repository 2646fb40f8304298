import os
import time

from flux2_te.checkpoint.change_time import change_time


def test_it_moves_with_a_write_whose_times_are_set_back_and_not_with_a_read(tmp_path):
    (path := tmp_path / "w").write_bytes(b"a")
    status, before = path.stat(), change_time(path)
    time.sleep(0.05)  # file times are coarse
    assert path.read_bytes() == b"a" and change_time(path) == before
    with path.open("r+b") as file:
        file.write(b"b")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert change_time(path) != before
