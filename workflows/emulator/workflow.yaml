# An emulator of a field on a grid: by default, of the monthly sea temperature along the equator.
name: emulator
params:
  data: ""                  # a NetCDF, Zarr or GRIB file, or a glob; by default a file of the iris-sample-data package
  variable: surface_temperature
  cycle: day_of_year        # hour_of_day for hourly data
  train_until: 2009-06
  test_from: 2009-07
  leads: 6                  # steps of each forecast
  train_leads: 3            # steps that the model is trained on
  epochs: 20
  batch_size: 4
  seed: 0
  nodes: 1

steps:
  locate:
    run: |
      python -c 'import json, sys
      path = "".join(sys.argv[1:]) or __import__("iris_sample_data").path + "/ostia_monthly.nc"
      print(json.dumps({"path": path}))' $(params.data) > $(self.out)/results.json

  dataset:
    convert:
      files: $(steps.locate.results.path)
      join: true
      fields:
        past: {source: $(params.variable), window: 2, missing: mask, normalize: standardize}
        next: {source: $(params.variable), shift: 2, missing: mask, normalize: standardize}
        clock: {clock: [$(params.cycle)], window: 3}
      split: {train: {until: $(params.train_until)}, test: {from: $(params.test_from)}}

  fit:
    train:
      data: $(steps.dataset.out)
      model: model.py:Emulator
      inputs: [past, past_mask, clock]
      targets: next
      loss: mse
      rollout: $(params.train_leads)
      optimizer: {lr: 0.01}
      lr_decay: cosine
      epochs: $(params.epochs)
      batch_size: $(params.batch_size)
      seed: $(params.seed)
    resources: {nodes: $(params.nodes)}

  forecast:
    predict:
      model: $(steps.fit.out)
      data: $(steps.dataset.out)
      split: test
      rollout: $(params.leads)
      weights: {area: true}
      format: netcdf
