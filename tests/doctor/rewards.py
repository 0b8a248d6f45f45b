def breaks_after_ten_steps(args, sample, **kwargs):
    if sample.group_index >= 10 * args.rollout_batch_size:
        return 0.0
    return sum(character.isascii() for character in sample.response) / 8
