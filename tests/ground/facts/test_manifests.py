"""Facts on disk."""

MAIN = """
    import argparse, json, os, specjit, config
    args = argparse.Namespace(run_name=os.environ["RUN"], rate=2.0)
    def step(x, args):
        assert os.environ.get("READ") is None or args.run_name
        return x * args.rate * (3 if hasattr(config, "USE") else 1)
    f = specjit.specialize(step, persist=True, ignore=os.environ.get("IGNORE", ()))
    print(json.dumps([float(f(1.0, args)), int("loaded from the store" in specjit.explain(f))]))
"""


def test_only_what_was_read_counts_and_so_does_a_failed_read(project):
    project.write("main.py", MAIN), project.write("config.py", "")
    assert [project.run(RUN=name) for name in "ab"] == [[2, 0], [2, 1]]
    project.write("config.py", "USE = True")
    assert project.run(RUN="c") == [6, 0]


def test_a_function_that_never_loads_says_why(project):
    project.write("main.py", MAIN), project.write("config.py", "")
    warned = []
    for name in "abc":
        assert project.run(RUN=name, READ="1") == [2, 0]
        warned.append("loaded by none, because of this: args.run_name changed" in project.errors)
    assert warned == [False, False, True]
    runs = [project.run(RUN=name, READ="1", IGNORE="args.run_name") for name in "de"]
    assert runs == [[2, 0], [2, 1]]
