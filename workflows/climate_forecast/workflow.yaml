# Next year's air temperature over North America, from a Met Office climate simulation.
name: climate_forecast
params:
  data: ""                  # a NetCDF file; by default the one in the iris-sample-data package
  variable: air_temperature
  years: 4                  # how many past years the model sees
  framework: keras          # or torch
  epochs: 20
  seed: 0
  nodes: 2

steps:
  locate:
    run: python locate.py $(self.out) $(params.data)

  dataset:
    convert:
      files: $(steps.locate.results.path)
      fields:
        past: {source: $(params.variable), window: $(params.years), normalize: standardize}
        next: {source: $(params.variable), shift: $(params.years), normalize: standardize}
      split: {train: 0.7, val: 0.1, test: 0.2}      # in order, so the test years are the last

  fit:
    train:
      data: $(steps.dataset.out)
      model: model_$(params.framework).py:build
      inputs: past
      targets: next
      epochs: $(params.epochs)
      seed: $(params.seed)
      batch_size: 16
    stage: auto
    resources: {nodes: $(params.nodes), walltime: 20m}

  forecast:
    predict: {model: $(steps.fit.out), data: $(steps.dataset.out), split: test, rollout: 1, format: netcdf}
