import numpy as np


def test_both_shardings_give_the_same_fit(example, capsys):
    by_shard_map, by_vmap = example("several_devices").main(["--steps", "10"])
    np.testing.assert_allclose(by_shard_map, by_vmap, rtol=1e-3)
    assert by_vmap[-1] < by_vmap[0] / 20 and "on 4 devices" in capsys.readouterr().out
