"""Tests rules on random instances: the engine says where a rule applies, the runtime whether it holds."""
