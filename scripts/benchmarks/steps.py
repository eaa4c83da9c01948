"""The Python steps that account for the time above the baseline, in the calls nearest to their goals."""

import statistics
import timeit

from scripts.benchmarks.harness import print_table
from scripts.benchmarks.workloads import generate_transcript
from threadstore import estimate_tokens
from threadstore.messages.models import generate_id, validate_messages
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.storage.reads import build_messages, decode_bodies

CALLS_PER_SAMPLE = 10


async def run_benchmark(session):
    transcript = generate_transcript(5000)
    appended, resent, validated = transcript[:2], transcript[:1000], validate_messages(transcript)
    bodies = [message.body for message in validated]
    versions = [message.version for message in validated[:1000]]
    message_rows = [(message.body, generate_id(), False, None, message.version, 0) for message in validated]
    steps = {
        ("Append 2", "Check, copy and hash"): lambda: validate_messages(appended),
        ("Append 2", "Estimate tokens"): lambda: list(map(estimate_tokens, appended)),
        ("Append 2", "Make ids"): lambda: (generate_id(), generate_id()),
        ("Save 1,000 again", "Check, copy and hash"): lambda: validate_messages(resent),
        ("Save 1,000 again", "The prefix hash"): lambda: compute_prefix_hash(versions),
        ("Load 5,000", "Parse the JSON"): lambda: decode_bodies(bodies, "t", ()),
        ("Load 5,000", "Parse it, and make the envelopes"): lambda: build_messages(message_rows, "t", None),
    }
    rows = []
    for (call_name, step_name), step in steps.items():
        samples = timeit.repeat(step, number=CALLS_PER_SAMPLE, repeat=session.scale_size(50))
        rows.append([call_name, step_name, statistics.median(samples) / CALLS_PER_SAMPLE * 1e6])
    print_table("Python's steps, each on its own", ["Call", "Step", "Median µs"], rows)
