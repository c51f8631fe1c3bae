module dlock.invalid/dlock

go 1.22
