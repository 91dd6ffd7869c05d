# Energies and forces of atoms: by default, of simulated copper-gold clusters and crystals.
name: interatomic_potential
params:
  data: ""                  # your extended XYZ file, or a glob
  test_data: ""             # without it, a tenth of the frames of `data` is the test
  runs: 60                  # of ten frames each, simulated if there is no `data`
  cutoff: 4.0               # in Å
  width: 32
  layers: 2
  epochs: 20
  batch_size: 16
  seed: 0
  nodes: 1

steps:
  frames:
    run: python simulate.py $(self.out) $(params.runs) --data=$(params.data) --test-data=$(params.test_data)

  dataset:
    convert:
      files: $(steps.frames.results.files)
      fields:
        numbers: {source: numbers, ragged: true}
        positions: {source: positions, ragged: true}
        cell: {source: cell, store: false}
        pbc: {source: pbc, store: false}
        pairs: {from: [positions, cell, pbc], map: neighbours.py:pairs, args: &cutoff {cutoff: $(params.cutoff)},
                ragged: true, indexes: positions}
        offsets: {from: [positions, cell, pbc], map: neighbours.py:offsets, args: *cutoff, ragged: true}
        energy: {source: energy, dtype: float64}
        forces: {source: forces, ragged: true}
      split: $(steps.frames.results.split)
      split_by: random

  baseline:
    run: python baseline.py $(steps.dataset.out) $(self.out)
    show: true

  fit:
    train:
      data: $(steps.dataset.out)
      model: model.py:Potential
      args:
        atom_energies: $(steps.baseline.results.atom_energies)
        cutoff: $(params.cutoff)
        width: $(params.width)
        layers: $(params.layers)
      collate: concat
      inputs: [numbers, positions, pairs, offsets, positions_batch]
      targets: [energy, forces]
      loss: mse
      loss_weights: {energy: 0.1, forces: 1}
      metrics: rmse
      optimizer: {lr: 0.01}
      clip_norm: 1
      lr_decay: cosine
      epochs: $(params.epochs)
      batch_size: $(params.batch_size)
      seed: $(params.seed)
    env: {OMP_NUM_THREADS: 1}       # a batch of small molecules is too little work for more threads
    resources: {nodes: $(params.nodes)}

  test:
    predict: {model: $(steps.fit.out), data: $(steps.dataset.out), split: test}
