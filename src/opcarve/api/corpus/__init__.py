"""This package runs a build's task over a whole corpus, for `run_corpus`. Nothing here imports torch.

    job                     the job from start to end: read a batch, answer it, note the answers, write the rows
    formats                 which file is which, by its suffix
    source                  a job's input: the reader that its path calls for, and a hash of all that it names
    readers                 a corpus as batches of rows; Parquet, lines of text and folders of media
    delimited, json_lines   the readers of CSV and of JSON Lines
    inputs                  the columns that the model reads, and the files that they name
    predictor, answers      the public callable that answers a batch, and the table that it makes
    journal                 the answers so far, from which a killed job resumes
    writers, cells          the output's formats, and the values in those that are text
    cluster, shared_build   the same job on Ray Data, and the build on its way to the workers

`formats`, `inputs`, `predictor` and `shared_build` can be imported without pyarrow and Ray.
"""
