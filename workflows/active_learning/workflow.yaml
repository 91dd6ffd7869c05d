# Learns how strongly Jupiter perturbs an asteroid's orbit, and simulates next where an ensemble of networks disagrees.
name: active_learning
params:
  choice: spread            # of the next simulations: spread, distance or random
  rounds: 6
  first: 40                 # simulations in round 1, at random
  batch: 20                 # simulations in each later round
  pool: 4000                # candidates for each batch
  test: 2000                # simulations that only score the ensemble
  members: 4
  epochs: 150               # in each round
  seed: 0                   # of the first orbits, the candidates and the test set
  nodes: 1

steps:
  start:
    run: python orbits.py first $(params.first) --seed $(params.seed) --out $(self.out)

  test_runs:
    run: |
      python orbits.py test $(params.test) --seed $(params.seed) --out $(self.out)
      python simulate.py --table $(self.out)/orbits.csv > $(self.out)/variation.csv

  learn:
    repeat:
      rounds: $(params.rounds)
      carry:
        orbits: {first: $(steps.start.results.orbits), then: $(steps.choose.results.orbits)}
        ensemble: {then: $(steps.fit.out)}
        statistics: {then: $(steps.dataset.out)}
      steps:
        simulate:
          foreach: $(round.orbits)
          run: python simulate.py --orbit $(item.a) $(item.e) > $(self.out)/variation.csv
          cores: 1
          resources: {nodes: $(params.nodes)}

        dataset:
          convert:
            files: $(rounds.simulate.out)/*/*/variation.csv
            fields:
              orbit: {source: [a, e], normalize: standardize}
              variation: {source: variation, normalize: standardize}
            like: $(round.statistics)     # keeps round 1's scaling, which the carried weights expect

        fit:
          foreach: {seed: {range: $(params.members)}}
          train:
            data: $(steps.dataset.out)
            model: model.py:build
            inputs: orbit
            targets: variation
            loss: mse
            optimizer: {lr: 0.02}
            lr_decay: cosine
            epochs: $(params.epochs)
            batch_size: 1024
            seed: $(item.seed)
            init: $(round.ensemble)
          env: {OMP_NUM_THREADS: 1}       # the network is too small for more threads
          resources: {nodes: $(params.nodes)}

        choose:
          run: >
            python choose.py $(params.choice) --ensemble $(steps.fit.out) --dataset $(steps.dataset.out)
            --batch $(params.batch) --pool $(params.pool) --seed $(params.seed) --round $(round.number) --out $(self.out)

        test_set:
          convert: {files: $(steps.test_runs.out)/variation.csv, like: $(steps.dataset.out), split: {test: 1}}

        score:
          predict: {model: $(steps.fit.out), data: $(steps.test_set.out), batch_size: 1024}
