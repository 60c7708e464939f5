model:
  class_path: dynpg_torch.DynPG
  init_args:
    problem:
      class_path: dynpg_torch.catalogue.MaxCall
    seed: 1
trainer:
  accelerator: cpu
  max_time: "00:00:10:00"
