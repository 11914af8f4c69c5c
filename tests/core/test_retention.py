from prorata_core.retention import Retention


def test_an_owner_with_less_than_an_even_part_loses_nothing():
    kept = Retention()
    for number in range(5):
        kept.put(f"small {number}", 1, "bob")
    kept.put("ann's", 10_000, "ann")
    kept.put("cy's", 10_000, "cy")
    assert kept.trim(20_000) == ["ann's"]


def test_a_flood_among_500_owners_drops_only_its_own():
    kept = Retention()
    for number in range(1_500):
        kept.put(number, 1, f"p{number % 500}")
    for number in range(1_500, 9_000):
        kept.put(number, 1, "flood")
        kept.trim(2_000)
    assert list(kept) == [*range(1_500), *range(8_500, 9_000)]


def test_the_fullest_role_gives_way_and_a_newest_item_goes_last():
    kept = Retention()
    kept.put("quiet", 1, "ann", "a")
    for number in range(3):
        kept.put(f"busy {number}", 2, "ann", "b")
    kept.put("large", 7, "bob", "s")
    assert kept.pop_victim() == "busy 0"
    assert kept.trim(0) == ["large", "busy 1", "quiet", "busy 2"]
