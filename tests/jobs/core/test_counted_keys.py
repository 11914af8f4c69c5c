import random

from prorata_jobs.core import counted_keys
from prorata_jobs.core.counted_keys import CountedKeys


def test_it_agrees_with_a_plain_dict_as_it_grows_and_empties(monkeypatch):
    monkeypatch.setattr(counted_keys, "_CHUNK_KEYS", 4)
    dice, keys, plain = random.Random(1), CountedKeys(), {}
    for step in range(3_000):
        key, probe = (0, dice.randrange(60), 0), (0, dice.randrange(-1, 61), 0)
        count = dice.randrange(5) if step % 600 < 200 else 0
        keys.put(key, count)
        plain = {k: n for k, n in (plain | {key: count}).items() if n}
        assert keys.total == sum(plain.values())
        if plain:
            assert (keys.first, keys.last) == (min(plain), max(plain))
            assert keys.before(probe) == sum(n for k, n in plain.items() if k < probe)
        if later := [k for k in plain if k >= probe]:
            assert keys.first_from(probe) == min(later)
