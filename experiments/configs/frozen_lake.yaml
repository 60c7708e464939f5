model:
  class_path: dynpg_torch.DynPG
  init_args:
    problem:
      class_path: dynpg_torch.TabularMDP.from_gymnasium
      init_args:
        env_or_id: FrozenLake8x8-v1
