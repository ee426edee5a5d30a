instruction_sets: tuple[str, ...]
