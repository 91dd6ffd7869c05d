# Three cosmological parameters from the density of dark matter in N-body simulations, after CosmoFlow.
name: cosmoflow
params:
  simulations: 256
  particles: 64             # along one side
  box: 256                  # Mpc/h
  mesh_factor: 2            # gravity's mesh has so many cells along a side for each particle
  time_steps: 6
  bins: 64
  tile: 32
  network: small            # or mlperf
  widths: [16, 32, 32]
  dense: [64]
  dropout: 0
  learning_rate: 0.003
  epochs: 40
  batch_size: 32            # of one group
  groups: 2
  seed: 0
  nodes: 2
  data_nodes: 1             # for simulating, converting and predicting
  simulation_cores: 1       # more of them leave each simulation more memory
  walltime: 30m
  onednn: 0                 # TensorFlow's oneDNN kernels, which are slow on narrow convolutions

steps:
  simulate:
    foreach: {seed: {range: $(params.simulations)}}
    run: >-
      python simulate.py $(item.seed) $(params.particles) $(params.mesh_factor) $(params.time_steps) $(params.box)
      $(self.out)/snapshot.h5
    cores: $(params.simulation_cores)
    resources: &data_job {nodes: $(params.data_nodes), walltime: $(params.walltime)}

  dataset:
    convert:
      files: $(steps.simulate.out)/*/snapshot.h5
      fields:
        density:
          source: PartType1/Coordinates
          grid: {bins: $(params.bins), box: Header@BoxSize, method: cic}
          tile: [$(params.tile), $(params.tile), $(params.tile)]
          normalize: [log1p, standardize]
        cosmology: {source: [Header@Omega0, Header@Sigma8, Header@PrimordialIndex], normalize: standardize}
      split: {train: 0.65, val: 0.1, test: 0.25}      # by simulation, never by tile
    resources: *data_job

  fit:
    train:
      data: $(steps.dataset.out)
      model: model.py:$(params.network)
      args:
        widths: $(params.widths)
        dense: $(params.dense)
        dropout: $(params.dropout)
        learning_rate: $(params.learning_rate)
      inputs: density
      targets: cosmology
      augment: model.py:turn
      epochs: $(params.epochs)
      batch_size: $(params.batch_size)
      seed: $(params.seed)
      strategy: hybrid
      groups: $(params.groups)
      larc: true
      lr_decay: linear
      xla: false            # its 3-D convolutions are slow on CPUs
    env: {TF_ENABLE_ONEDNN_OPTS: $(params.onednn)}
    resources: {nodes: $(params.nodes), walltime: $(params.walltime)}

  estimate:
    predict: {model: $(steps.fit.out), data: $(steps.dataset.out), split: test}
    resources: *data_job

  score:
    run: python score.py $(steps.dataset.out) $(steps.estimate.out) $(self.out)
    show: true
    resources: {walltime: $(params.walltime)}
