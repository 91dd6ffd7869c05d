# Gluinos or ordinary jets, from a calorimeter image and from the list of jets. Needs the package pythia8mc.
name: hep_classifier
params:
  files: 4                  # of each kind
  events_per_file: 1250
  underlying_event: false   # true also simulates the protons' other collisions, which is slower
  cells: 64                 # of the calorimeter, along each of eta and phi
  pixels: 32                # of the image, along each side; it should divide `cells`
  jets: 14                  # the LSTM sees so many of the hardest
  widths: [16, 32, 32]
  units: 20
  learning_rate: 0.003
  epochs: 16
  batch_size: 64            # of one group
  groups: 2
  seed: 0
  nodes: 2
  data_nodes: 1             # for simulating, converting and predicting
  walltime: 30m

steps:
  signal:
    foreach: &seeds {seed: {range: $(params.files)}}
    run: >
      python simulate.py signal $(item.seed) $(params.events_per_file) $(params.cells) $(self.out)/events.root
      PartonLevel:MPI=$(params.underlying_event)
    inputs: [gluino.slha]
    resources: &data_job {nodes: $(params.data_nodes), walltime: $(params.walltime)}

  background:
    foreach: *seeds
    run: >
      python simulate.py background $(item.seed) $(params.events_per_file) $(params.cells) $(self.out)/events.root
      PartonLevel:MPI=$(params.underlying_event)
    resources: *data_job

  dataset:
    convert:
      files:
        - {glob: $(steps.signal.out)/*/events.root, values: {signal: 1}}
        - {glob: $(steps.background.out)/*/events.root, values: {signal: 0}}
      fields:
        towers:
          source: [Events/Tower_pt, Events/Tower_eta, Events/Tower_phi, Events/Tower_em, Events/Tower_tracks]
          store: false
        small_jets: {source: [Events/Jet_pt, Events/Jet_eta, Events/Jet_phi, Events/Jet_mass], store: false}
        large_jets: {source: [Events/LargeJet_eta, Events/LargeJet_mass], store: false}
        image:
          from: towers
          map: features.py:calorimeter
          args: {pixels: $(params.pixels)}
          normalize: [log1p, standardize]
          channel_axis: -1
        jets: {from: small_jets, map: features.py:sequence, pad: $(params.jets), normalize: standardize, channel_axis: -1}
        cuts: {from: [small_jets, large_jets], map: features.py:cut_variables}
        signal: {source: "@signal"}
        weight: {source: Events/weight}
      split: {train: 0.65, val: 0.05, test: 0.3}
      split_by: random      # events are independent, and each split needs both kinds
    resources: *data_job

  cnn:
    train: &training
      data: $(steps.dataset.out)
      model: model.py:cnn
      args: {widths: $(params.widths), learning_rate: $(params.learning_rate)}
      inputs: image
      targets: signal
      weights: weight
      augment: model.py:turn
      epochs: $(params.epochs)
      batch_size: $(params.batch_size)
      seed: $(params.seed)
      strategy: downpour
      groups: $(params.groups)
      lr_decay: cosine
      xla: false
    resources: &training_job {nodes: $(params.nodes), walltime: $(params.walltime)}

  lstm:
    train:
      <<: *training
      model: model.py:lstm
      args: {units: $(params.units), learning_rate: $(params.learning_rate)}
      inputs: jets
      augment: null
      strategy: easgd
    resources: *training_job

  cnn_scores:
    predict: {model: $(steps.cnn.out), data: $(steps.dataset.out), split: test, batch_size: 256}
    resources: *data_job

  lstm_scores:
    predict: {model: $(steps.lstm.out), data: $(steps.dataset.out), split: test, batch_size: 256}
    resources: *data_job

  score:
    run: python score.py $(steps.dataset.out) $(steps.cnn_scores.out) $(steps.lstm_scores.out) $(self.out)
    show: true
