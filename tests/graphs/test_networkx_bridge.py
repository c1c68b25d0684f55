import networkx as nx

import gmcontrol as gm


def test_agents_and_factors_form_a_bipartite_graph():
    agents = ["a", (0, "SameTarget"), "SameTarget 0"]
    twice = gm.SameTarget("a", "SameTarget 0", 1.0)
    graph = gm.FactorGraph(agents, 3).add(twice, twice, gm.Table("a", [1, 2, 3]), gm.OneToOne())

    network = graph.observe("a", 2).to_networkx()

    assert [node for node, kind in network.nodes(data="kind") if kind == "agent"] == agents
    factors = [node for node, kind in network.nodes(data="kind") if kind == "factor"]
    assert tuple(network.nodes[node]["factor"] for node in factors) == graph.factors
    assert [list(network[node]) for node in factors] == [agents[::2], agents[::2], ["a"], agents]
    assert nx.get_node_attributes(network, "observed") == {"a": 2}
    assert nx.is_bipartite(network)
