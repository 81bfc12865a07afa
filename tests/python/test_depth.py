"""Nothing recurses on the depth of a graph."""

from support import run_script

# A frame of 100 bytes for each op would overflow the thread's stack, which ends the process.
SCRIPT = """
    import concurrent.futures, io, threading, torch, kiln

    def pointwise(x):
        for _ in range(1500):
            x = (x + 0.5).abs()
        return x

    def views(x):
        for _ in range(1500):
            x = x.t().flip(0)
        return x + 1

    def weights_alone(x):
        return x @ pointwise(WEIGHT)

    WEIGHT = torch.randn(4, 4)
    layers = torch.nn.Sequential(*(layer for _ in range(1000) for layer in (torch.nn.Linear(4, 4), torch.nn.Tanh())))

    @torch.no_grad()
    def check(model):
        fast, x, file = kiln.compile(model, strict=True), torch.rand(4, 4), io.BytesIO()
        torch.testing.assert_close(fast(x), model(x))
        assert kiln.explain(fast).compiled_calls == 1 and not kiln.explain(fast).aten_ops
        kiln.save(fast, file)
        file.seek(0)
        assert kiln.explain(kiln.load(file)).signatures == kiln.explain(fast).signatures

    threading.stack_size(256 * 1024)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        list(pool.map(check, [pointwise, views, weights_alone, layers.eval()]))
"""


def test_deep_graphs_compile_save_and_load_on_a_small_stack(tmp_path):
    run_script(SCRIPT, cwd=tmp_path)
