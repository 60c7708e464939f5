"""Problems: simulators, tabular MDPs, Gymnasium environments, readers and the catalogue."""
