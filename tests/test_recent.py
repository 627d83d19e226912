from prefixkv._recent import Recent


def test_it_keeps_the_keys_that_were_put_last():
    recent = Recent(2)
    for value, key in enumerate("abac"):
        recent.put(key, value)
    assert dict(recent) == {"a": 2, "c": 3}
