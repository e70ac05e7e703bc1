"""Tests rules on random instances: the real engine says where a rule applies, the runtime whether it holds."""
