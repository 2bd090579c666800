"""`nbdist.compare`: a parallel model beside a plain one."""
