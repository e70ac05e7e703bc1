"""Why a run ended as it did: what became of a user's rules, and what kept the memory up."""
