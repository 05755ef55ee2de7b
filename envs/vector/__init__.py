"""SB3 `VecEnv` implementations: batched, serial and multiprocess."""
