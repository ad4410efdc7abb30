app_name: swarmfit
header: ""
footer: ""
template: |-
  Train networks with a particle swarm, or cluster a table, over many trials at once.

  Usage: python train.py [-m] KEY=VALUE ...      (swarmfit-train, once installed)

  Examples
    python train.py dataset=sonar
    python train.py dataset=iris method=fcm protocol=paper
    python train.py dataset=file dataset.path=plants.csv dataset.target=species
    python train.py dataset=seeds model.hidden=[32,16] pso.iterations=2000
    python train.py -m dataset=iris,sonar method=kmeans,fnn_pso    a sweep, with one report
    python train.py dataset=sonar tune=pso                         search the PSO parameters
    python train.py +experiment=NAME                               use conf/experiment/NAME.yaml
    python train.py resume=outputs/RUN                             resume an interrupted run

  Main keys, each with its default first
    dataset    iris, breast_cancer, seeds, mammographic_mass, sonar, file
    method     fnn_pso, fnn_adam, kmeans, fcm, pso_kmeans, random_forest, gradient_boosting,
               sklearn (with estimator._target_=CLASS)
    protocol   default, paper
    trials     10
    seed       0
    scale      robust, standard, minmax, none
    clusters   the number of classes, an integer, or auto
    dataset.*  path, target, test_path, drop, missing, _target_ (a Dataset or DataModule), ...
    loss       auto, error_rate, f1_macro, poisson, a cost matrix, a torchmetrics class, ...
    callbacks  null, early_stopping, model_checkpoint, or +callbacks.NAME._target_=CLASS
    logger     null, csv, or +logger.NAME._target_=CLASS
    metrics    +metrics.NAME._target_=CLASS for a torchmetrics metric
    adam.*     iterations, learning_rate, penalty, batch_size
    pso.*      particles, iterations, inertia, cognitive, social, topology, ...
    split.*    test, folds, group, time, monitor
    model.*    hidden, activation, _target_
    trainer.*  Lightning Trainer arguments: accelerator, devices, num_nodes, ...

  --cfg job lists every key, and docs/reference.md describes them.
  Next: tensorboard --logdir outputs, swarmfit-predict RUN FILE, swarmfit-report DIR
