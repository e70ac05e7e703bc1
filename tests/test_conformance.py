"""A sample of ONNX's node tests. `make conformance` runs them all."""

import conformance

ONE_IN = 60


def test_a_sample_of_node_tests_still_passes():
    sample = conformance.node_tests()[::ONE_IN]
    outcomes = [outcome for *_, outcome in conformance.outcomes(sample)]
    assert not [outcome for outcome in outcomes if outcome.startswith(conformance.FAILED)]
    assert outcomes.count("passed") > len(sample)
