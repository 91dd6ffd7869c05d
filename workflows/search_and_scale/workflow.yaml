# Tunes a network at a small batch on single ranks, then trains it on four at 16 times the batch. The data is synthetic.
name: search_and_scale
params:
  spectra: 16000
  trials: 12
  epochs: 10
  seed: 0
  slots: 2                  # trials side by side
  nodes: 4                  # of the large runs
  small_batch: 16
  large_batch: 256

steps:
  simulate:
    run: python simulate.py $(params.spectra) $(self.out)/spectra.h5

  dataset:
    convert:
      files: $(steps.simulate.out)/spectra.h5
      fields:
        spectrum: {source: spectrum, normalize: standardize}
        line: {source: line, normalize: standardize, channel_axis: -1}
      split: {train: 0.8, val: 0.2}

  tune:
    search:
      train: &training
        data: $(steps.dataset.out)
        model: model.py:build
        lr_decay: cosine
        inputs: spectrum
        targets: line
        epochs: $(params.epochs)
        seed: $(params.seed)
        batch_size: $(params.small_batch)
        xla: false
      space:
        args.learning_rate: {log: [1e-4, 3e-2]}
        args.width: {choice: [32, 64, 128]}
      trials: $(params.trials)
      seed: $(params.seed)
    resources: {nodes: $(params.slots), walltime: 20m}

  scaled:
    train:
      <<: *training
      args: $(steps.tune.results.best.args)
      batch_size: $(params.large_batch)
      lr_scaling: {rule: sqrt, base_batch: $(steps.tune.results.best.batch_size), warmup_epochs: 1}
    resources: {nodes: $(params.nodes), walltime: 20m}

  unscaled:
    train:
      <<: *training
      args: $(steps.tune.results.best.args)
      batch_size: $(params.large_batch)
    resources: {nodes: $(params.nodes), walltime: 20m}

  compare:
    run: >
      python compare.py $(steps.dataset.out) $(steps.tune.out)/best $(steps.scaled.out) $(steps.unscaled.out) $(self.out)
    show: true
