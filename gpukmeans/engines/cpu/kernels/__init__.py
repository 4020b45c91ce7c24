"""The dense kernels. Threads share out the rows in *blocks*, and read them a *batch* at a time.

layout, row_loader, columns   read the user's rows as they lie
measure                       float64 distances, and the value range
direct                        labels and seeds by differences, for few centres or columns
codes, centers, bounds        rows and centres as 16-bit points, and what those prove
tiles, dot_tile               the codes' dot products
screen, yinyang, assign       labels from codes: screen, then recheck the undecided rows
neighbors                     each row's few nearest centres, from codes
seeds                         k-means++ over codes
update                        the clusters' sums and means
batch                         Lloyd's passes over many small problems
segments                      the dynamic programme for one column
"""
