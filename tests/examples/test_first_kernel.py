def test_first_kernel(example, capsys):
    example("first_kernel").main("--nodes 50 --edges 300".split())
    out = capsys.readouterr().out
    assert "The gradients for x and w agree." in out
    assert "out of range" in out and "first_kernel.py" in out
