"""What the scan policies keep on the chip and on the host, as the TPU compiler assigns it."""

import pytest

from tests.compiler.backends.programs import Policy, recurrence

#: A carry is too large for the chip's vector memory to hide, and there are `LENGTH` of them.
ROWS, WIDTH, LENGTH = 4096, 1024, 200
CARRY = ROWS * WIDTH * 4
#: The carries that one step and its transpose may hold, beside those that are saved.
WORKING = 4


@pytest.fixture
def carries(compiled):
    def measure(remat):
        memory = compiled(*recurrence(remat, LENGTH, ROWS, WIDTH)).memory_analysis()
        device, host = memory.temp_size_in_bytes / CARRY, memory.host_temp_size_in_bytes / CARRY
        print(f"{remat!r}: {device:.1f} carries on the chip, {host:.1f} on the host")
        return device, host

    return measure


def test_saved_carries_fill_the_chip(carries):
    device, host = carries(True)
    assert LENGTH - 1 <= device <= LENGTH + WORKING and host == 0


def test_offload_moves_the_carries_to_the_host(carries):
    device, host = carries("offload")
    assert device <= WORKING and LENGTH - 1 <= host <= LENGTH + 1


def test_offloaded_internals_move_to_the_host(carries):
    kept, _ = carries(Policy(save_block_internals="hidden"))
    device, host = carries(Policy(offload_block_internals="hidden"))
    assert LENGTH - 1 <= host <= LENGTH + 1
    assert device <= kept - LENGTH + WORKING


@pytest.mark.parametrize("k", [4, 16])
def test_checkpoints_hold_their_bound(carries, k):
    device, host = carries(Policy(checkpoints=k))
    assert k - 1 <= device <= k + WORKING and host == 0


@pytest.mark.parametrize("budget", [16, 64])
def test_a_memory_budget_holds(carries, budget):
    device, host = carries(Policy(memory_budget=budget * CARRY))
    assert budget / 2 <= device <= budget and host == 0
