"""Files whose rows are labelled by time, such as a historian's daily exports, as one record.

`parsing` turns each file into parts, which are kept in a cache. `index` lists the files and their
parts, and cuts time into chunks. `merging` gives a chunk's samples from the parts that reach into
it, and `arrays` reads the chunks for a job.
"""
