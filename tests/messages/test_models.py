import os
import random

import pytest

from threadstore.messages.models import generate_id


def test_seeding_the_random_module_does_not_repeat_ids():
    state, suffixes = random.getstate(), set()
    for _ in range(2):
        random.seed(0)
        suffixes.add(generate_id()[-16:])
    random.setstate(state)
    assert len(suffixes) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_makes_other_ids_than_its_parent():
    read_descriptor, write_descriptor = os.pipe()
    if not (child := os.fork()):
        os.write(write_descriptor, generate_id().encode())
        os._exit(0)
    os.waitpid(child, 0)
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        child_id = pipe.read()
    parent_id = generate_id()
    assert len(child_id) == len(parent_id)
    assert child_id[-16:] != parent_id[-16:]
