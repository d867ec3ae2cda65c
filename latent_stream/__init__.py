"""PCA, PCR and NIPALS PLS on labelled arrays larger than memory."""
