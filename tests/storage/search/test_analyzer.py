"""Which text is indexed, and which spellings of a word match it."""

import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.storage.search.helpers import append_texts, search_ids
from tests.support.chats import make_tool_calls, make_tool_result, make_user_message
from threadstore import Message
from threadstore.storage.search.analyzer import analyze_word, extract_terms
from threadstore.storage.search.spelling import extract_words


async def test_matching_ignores_case_accents_and_inflection_in_every_script(store, thread):
    await append_texts(
        thread,
        cafe="Meet at the CAFÉ in Łódź, Hauptstraße",
        stem="She was running and bought shoes",
        korean="어제 주문을 취소했어요",
        chinese="我想退款这个订单",
        japanese="明日は東京でラーメンを食べます",
        hindi="मेरी किताब कहाँ है",
        odd="before\0nul \ud800 after",
        owner="It's Melanie’s violin",
    )
    queries_by_id = {
        "cafe": ["cafe", "cafe\u0301", "lodz", "HAUPTSTRASSE", "ｃａｆｅ"],
        "stem": ["runs", "shoe", "buy"],
        "korean": ["주문", "취소", "주문이"],
        "chinese": ["退款", "订单", "款", '"退款这个"'],
        "japanese": ["東京", "ラーメン", "ﾗｰﾒﾝ"],
        "hindi": ["किताब"],
        "odd": ["nul"],
        "owner": ["melanie"],
    }
    for id, queries in queries_by_id.items():
        for query in queries:
            assert await search_ids(thread, query) == await search_ids(store, query) == [id], query
    assert await search_ids(thread, "款退 京都") == []


async def test_a_query_has_the_same_spelling_variants_as_a_message(thread):
    await append_texts(thread, order="ORD-7731", other_order="ORD-7732", army='צה"ל')
    for query in ("ORD\u20117731", "ＯＲＤ－７７３１"):
        assert await search_ids(thread, query) == ["order"]
    for query in ('צה"ל', "צה\u05f4ל"):
        assert await search_ids(thread, query) == ["army"]


async def test_tool_arguments_and_results_are_indexed_without_json_keys_or_base64(thread):
    encoded_data = base64.b64encode(random.Random(1).randbytes(300)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded_data}"}}
    await thread.append(
        Message(make_tool_calls("c1", "c2", arguments=json.dumps({"city": "Zürich\nairport"})), "call"),
        Message(
            make_tool_result(
                "c1", json.dumps({"weather": [json.dumps({"sky": "foggy"})], "map": encoded_data})
            ),
            "result",
        ),
        Message(make_tool_result("c2", '{"wind": "gusty", "pressure": "lo'), "cut"),
        make_user_message([image]),
    )
    assert await search_ids(thread, "zurich") == await search_ids(thread, "airport") == ["call"]
    assert await search_ids(thread, "foggy") == ["result"]
    assert await search_ids(thread, "gusty") == ["cut"]
    assert (
        await search_ids(
            thread, f"city weather sky wind role content {' '.join(extract_terms(encoded_data))}"
        )
        == []
    )


async def test_a_number_in_a_tool_result_is_indexed_as_its_source_text(thread):
    await thread.append(
        Message(make_tool_result("c", '{"price": 12.50, "paid": true, "items": [[7, {}]]}'), "result")
    )
    assert await search_ids(thread, "12.50") == await search_ids(thread, "7") == ["result"]
    assert await search_ids(thread, "true price") == []


@given(st.text(st.characters(exclude_characters="_") | st.sampled_from("aZ9 's’-.é\u0301退주\ud800")))
def test_cached_tokenization_equals_word_by_word_analysis(text):
    assert extract_terms(text) == [term for word in extract_words(text) for term in analyze_word(word)]


@pytest.mark.parametrize(
    ("variant", "plain"),
    [
        pytest.param("الفات\u0640\u0640ورة", "الفاتوره", id="tatweel_and_teh_marbuta"),
        pytest.param("الر\u064e\u0651ح\u0652م\u064e\u0670ن\u06d6", "الرحمن", id="arabic_marks"),
        pytest.param("\u0671لكتاب أحمد", "الكتاب احمد", id="alef"),
        pytest.param("\u06a9تاب\u200cها عل\u06cc", "كتابها علي", id="persian"),
        pytest.param("٤٤١٧ ۴۲ ४२ ๔๒", "4417 42 42 42", id="digits"),
        pytest.param("ש\u05b8\u05c1לו\u05b9ם צה\u05f4ל", "שלום צהל", id="hebrew"),
        pytest.param("צה\"ל ג'ירפה", "צה\u05f4ל ג\u05f3ירפה", id="hebrew_keyboard"),
        pytest.param("हिन्दी सम्बन्ध पण्डित", "हिंदी संबंध पंडित", id="anusvara"),
        pytest.param("м'яч", "мяч", id="ukrainian_apostrophe"),
        pytest.param("ܫ\u0720\u0733ܡ\u0733ܐ", "ܫܠܡܐ", id="syriac"),
        pytest.param("ΟΔΌΣ ᾠδή", "οδος ωδη", id="greek"),
        pytest.param("Ёлка за\u0301мок м\u02bcясо", "елка замок м'ясо", id="cyrillic"),
        pytest.param("\u095bरूर हँसी", "जरूर हंसी", id="devanagari"),
        pytest.param("അവന\u0d4d\u200d", "അവ\u0d7b", id="malayalam"),
        pytest.param("リンゴ 葛\U000e0100飾", "りんご 葛飾", id="japanese"),
        pytest.param("in\u2060vo\u200eice Hawai\u02bbi", "invoice hawaii", id="invisible_characters"),
    ],
)
def test_spelling_variants_have_equal_terms(variant, plain):
    assert extract_terms(variant) == extract_terms(plain) != []


@pytest.mark.parametrize(("first", "second"), [("काम", "कम"), ("かき", "かぎ"), ("ཀི", "ཀུ"), ("ข้าว", "ขาว")])
def test_a_mark_that_makes_another_word_is_kept(first, second):
    assert extract_terms(first) != extract_terms(second)
