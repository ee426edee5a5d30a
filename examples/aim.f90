! Reads a distance and a height, and finds by Newton's method the speed and angle of a throw that
! has them. The network is the solver's model of the throw. c_and_fortran.py writes throw.c, and
! builds this with:
!
!   gfortran -O3 aim.f90 throw.c
program aim
  use, intrinsic :: iso_c_binding, only: c_double
  implicit none

  interface
    subroutine throw_jacobian(row, result, jacobian) bind(c)
      import :: c_double
      real(c_double), intent(in) :: row(2)
      ! C's rows are Fortran's columns, so jacobian(i, o) is d result(o) / d row(i).
      real(c_double), intent(out) :: result(2), jacobian(2, 2)
    end subroutine
  end interface

  real(c_double) :: wanted(2), launch(2), found(2), slopes(2, 2), miss(2), determinant
  integer :: step

  read (*, *) wanted
  launch = [20.0_c_double, 40.0_c_double]
  do step = 1, 20
    call throw_jacobian(launch, found, slopes)
    miss = wanted - found
    if (maxval(abs(miss)) < 1e-10_c_double) exit
    determinant = slopes(1, 1) * slopes(2, 2) - slopes(2, 1) * slopes(1, 2)
    launch(1) = launch(1) + (slopes(2, 2) * miss(1) - slopes(2, 1) * miss(2)) / determinant
    launch(2) = launch(2) + (slopes(1, 1) * miss(2) - slopes(1, 2) * miss(1)) / determinant
  end do
  print '(4es25.16)', launch, found
end program
