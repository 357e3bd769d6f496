import gc
import os

from retinue import SessionService
from retinue._util.store_files import is_store_file


async def test_a_stores_files_are_known_under_any_name(stored, path, tmp_path):
    assert is_store_file(path), "It is known before it is made."
    await stored.create_session()
    (tmp_path / "soft").symlink_to(f"{path}-shm")
    (tmp_path / "dangling").symlink_to(f"{path}-journal")
    os.link(path, tmp_path / "hard")
    (tmp_path / "desk.db.txt").write_text("notes")
    for name in "desk.db", "desk.db-wal", "soft", "hard":
        assert is_store_file(tmp_path / name)
        assert is_store_file((tmp_path / name).stat())
    assert is_store_file(tmp_path / "dangling")
    for name in "desk.db.txt", "absent", ".":
        assert not is_store_file(tmp_path / name)
    assert is_store_file(path.rename(tmp_path / "moved"))


async def test_the_file_of_a_store_that_is_gone_is_an_ordinary_file(path):
    service = SessionService(path)
    await service.create_session()
    await service.close()
    del service
    gc.collect()
    assert not is_store_file(path)
