"""Fusions whose cheapest variant changes with the shape: both are timed on an H100, at a shape on either side."""

from variants import compiled, compilers, planner_of, run_all
from workloads import F32, Arg, batchnorm_relu_nhwc, column_sum, of, softmax

# The rules that give the other variant, and the fusion at two shapes.
CASES = [
    (("reduce_in_parts",), [of(column_sum, Arg(shape)) for shape in [(8, 1 << 24), (1 << 21, 64)]]),
    (("reduce_in_parts", "online_softmax"), [of(softmax, Arg(shape)) for shape in [(1 << 15, 4096), (32, 1 << 22)]]),
    (
        ("reduce_in_parts", "one_pass_variance"),
        [
            of(batchnorm_relu_nhwc, Arg(shape), *[Arg(shape[-1:], F32)] * 2)
            for shape in [(4, 7, 7, 1 << 19), (128, 56, 56, 256)]
        ],
    ),
]


def build(case, side):
    """The plan without the rules, the plan with them, and whether the cost model takes the second."""
    rules, workloads = CASES[case]
    planner = planner_of(workloads[side])
    variants, taken = planner.variants, ()
    for rule in rules:
        taken += (next(other for other in variants[taken].choice.alternatives if other.rule == rule),)
    chosen = planner.cheapest().choice.terms
    assert chosen in (variants[()].choice.terms, variants[taken].choice.terms), "the model took a third variant"
    return compiled(variants[()].plan()), compiled(variants[taken].plan()), chosen == variants[taken].choice.terms


def main():
    wrong = []
    with compilers() as pool:
        jobs = {(case, side): pool.submit(build, case, side) for case in range(len(CASES)) for side in (0, 1)}
        print("| fusion | shape | rules | as written, µs | rewritten, µs | chosen |")
        print("| --- | --- | --- | ---: | ---: | --- |")
        for (case, side), future in jobs.items():
            (rules, workloads), (*executables, rewritten) = CASES[case], future.result()
            (plain, _), (other, difference) = run_all(workload := workloads[side], executables)
            wrong += [f"{workload.name}: {difference}"] * bool(difference)
            cells = [workload.name, " x ".join(map(str, workload.args[0].shape)), ", ".join(f"`{r}`" for r in rules)]
            cells += [f"{plain:.0f}", f"{other:.0f}", "rewritten" if rewritten else "as written"]
            print(f"| {' | '.join(cells)} |")
    assert not wrong, wrong


if __name__ == "__main__":
    main()
