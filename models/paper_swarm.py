"""A swarm crosses 20 × 16 km in 15 hours, round four obstacles.

The task is that of Zhu, Morelli and Ferrari, "Value Function Approximation for the Control of
Multiscale Dynamical Systems". They give no coordinates, so the obstacles and densities are ours.
"""

import shapely

import gmcontrol as gm
from gmcontrol import densities as gd

boxes = [(6, 0, 8, 4.5), (6, 7, 9, 11), (11.5, 3, 13.5, 8.5), (11, 11.5, 14, 16)]
problem = gd.SwarmProblem(
    gm.Workspace(bounds=(0, 0, 20, 16), obstacles=[shapely.box(*box) for box in boxes]),
    start=gd.GaussianMixture([0.5, 0.5], [(2.5, 4), (2.5, 12)], covariances=0.5),
    goal=gd.GaussianMixture([0.3, 0.4, 0.3], [(17, 3), (17.5, 8), (17, 13)], covariances=0.5),
    horizon=15.0,
    noise=0.01,
)

if __name__ == "__main__":
    run = gd.simulate(problem, gd.plan(problem), agents=500, seed=0)
    print(f"mean energy {run.energy:.2f} km²/h, {run.contacts.sum()} wall contacts")
