import json

from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from threadstore.messages.serialization import (
    compute_prefix_hash,
    compute_version,
    decode_json,
    encode_json,
    format_prefix_hash,
)

text = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\ud83d"))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=12)


@given(values)
def test_the_version_is_the_hash_of_the_documented_canonical_form(value):
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert compute_version(value, "") == xxh3_128_hexdigest(canonical.encode("utf-8", "backslashreplace"))


@given(values)
def test_any_value_round_trips(value):
    assert json.dumps(decode_json(encode_json(value))) == json.dumps(value)


def test_every_character_is_hashed_as_json_writes_it():
    all_characters = "".join(chr(code) for code in range(0x11000) if not 0xD800 <= code <= 0xDFFF)
    assert compute_version(all_characters, "") == xxh3_128_hexdigest(
        json.dumps(all_characters, ensure_ascii=False).encode()
    )


def test_versions_and_prefix_hashes_never_change():
    messages = [{"role": "user", "content": "héllo 😀"}, {"b": [1e22, 2**65, None], "a": "\ud83d\0"}]
    versions = [compute_version(message, "") for message in messages]
    assert versions == ["2b092e8e9d9013814ed9aeb405c4e45b", "90c98bd92c710c336feedb85a469c677"]
    assert format_prefix_hash(compute_prefix_hash(versions)) == "aae75a9c688ef97aa98cd1d4c843d477"
