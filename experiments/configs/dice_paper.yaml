model:
  class_path: dynpg_torch.DynPG
  init_args:
    problem: dice
    preset: paper
    epsilon: 0.12
