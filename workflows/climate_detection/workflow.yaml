# Boxes around cyclones and atmospheric rivers, from maps of which few are labelled. The weather is synthetic.
name: climate_detection
params:
  files: 4
  test_files: 1
  maps_per_file: 192
  labelled_every: 2         # one training map in so many has boxes; all test maps have
  height: 32
  width: 48
  widths: [32, 32]
  kernel: 3
  classes: 2
  learning_rate: 0.005
  reconstruction_weight: 10
  epochs: 20
  batch_size: 16
  labelled_batch_size: 8    # batch_size over labelled_every, so that both trainings make as many updates
  strategy: sync
  groups: 1
  seeds: 3                  # how often each training is repeated
  nodes: 1                  # of each training
  data_nodes: 1             # for simulating and converting
  walltime: 30m

steps:
  simulate:
    foreach: {seed: {range: $(params.files)}}
    run: >
      python simulate.py train $(item.seed) $(params.maps_per_file) $(params.height) $(params.width)
      $(params.labelled_every) $(self.out)/maps.h5
    resources: &data_job {nodes: $(params.data_nodes), walltime: $(params.walltime)}

  simulate_test:
    foreach: {seed: {range: $(params.test_files)}}
    run: >
      python simulate.py test $(item.seed) $(params.maps_per_file) $(params.height) $(params.width)
      1 $(self.out)/maps.h5
    resources: *data_job

  all_maps:
    convert: &maps
      files:
        - {glob: $(steps.simulate.out)/*/maps.h5, split: train}
        - {glob: $(steps.simulate_test.out)/*/maps.h5, split: test}
      fields:
        image: {source: images, normalize: standardize, channel_axis: 0}
        boxes: {source: boxes}
        labelled: {from: boxes, map: labels.py:is_labelled}
    resources: *data_job

  labelled_maps:
    convert: {<<: *maps, where: labels.py:only_labelled}
    resources: *data_job

  with_unlabelled:
    foreach: &seeds {seed: {range: $(params.seeds)}}
    ranks: all
    train: &training
      data: $(steps.all_maps.out)
      model: model.py:build
      args: &network
        widths: $(params.widths)
        kernel: $(params.kernel)
        classes: $(params.classes)
        learning_rate: $(params.learning_rate)
        reconstruction_weight: $(params.reconstruction_weight)
        box_weight: $(params.labelled_every)      # the mean over a batch counts the unlabelled maps too
      inputs: image
      targets: {boxes: boxes, again: image}
      weights: {boxes: labelled}        # an unlabelled map only teaches the autoencoder
      augment: model.py:spin
      epochs: $(params.epochs)
      batch_size: $(params.batch_size)
      seed: $(item.seed)
      strategy: $(params.strategy)
      groups: $(params.groups)
      lr_decay: cosine
      xla: false
    resources: &training_job {nodes: $(params.nodes), walltime: $(params.walltime)}

  labelled_only:
    foreach: *seeds
    ranks: all
    train:
      <<: *training
      data: $(steps.labelled_maps.out)
      args: {<<: *network, box_weight: 1}
      batch_size: $(params.labelled_batch_size)
    resources: *training_job

  score:
    run: python score.py $(steps.all_maps.out) $(steps.with_unlabelled.out) $(steps.labelled_only.out) $(self.out)
    show: true
    resources: {walltime: $(params.walltime)}
