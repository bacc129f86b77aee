import pytest

from tests.distributed.ranks import Ranks, join


@pytest.fixture(scope="session")
def _shared():
    held = []
    yield held
    for ranks in held:
        ranks.close()


@pytest.fixture
def ranks(_shared):
    """Four ranks in a group that has gloo for the CPU. Tests share them, unless one leaves them out of step."""
    if _shared and not _shared[0].is_sound:
        _shared.pop().close()
    if not _shared:
        _shared.append(Ranks(4))
        _shared[0].run(join)
    return _shared[0]
