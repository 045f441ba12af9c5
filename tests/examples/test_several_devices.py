import numpy as np


def test_all_shardings_give_the_same_fit(example, capsys):
    direct, by_shard_map, by_vmap = example("several_devices").main(["--steps", "10"])
    np.testing.assert_allclose([direct, by_shard_map], [by_vmap] * 2, rtol=1e-3)
    assert by_vmap[-1] < by_vmap[0] / 20 and "on 8 devices" in capsys.readouterr().out
