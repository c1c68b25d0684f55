"""Six firefighters and three fires. Crowding at one fire is wasteful, so they split up in twos."""

import gmcontrol as gm

problem = gm.ControlProblem(
    gm.FactorGraph(agents=6, targets=["barn", "mill", "school"]).add(gm.Crowding(5.0)),
    dynamics=gm.SingleIntegrator(dim=2, noise=0.3),
    targets=gm.Targets([[-1.0, 0.7], [0.1, 1.3], [1.0, 0.6]], width=0.02),
    start=[0.0, 0.0],
    horizon=1.0,
)

if __name__ == "__main__":
    run = gm.simulate(problem, seed=0)
    print(run, [problem.graph.targets[fire] for fire in run.assignment], sep="\n")
