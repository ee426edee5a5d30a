/* Reads rows of numbers from the standard input, and prints each one's label and its probability.
   c_and_fortran.py writes wine.c and wine.h, and builds this with:

     cc -O3 -I. classify.c wine.c -lm */
#include <stdio.h>

#include "wine.h"

int main(void) {
  float row[WINE_INPUTS], probabilities[WINE_OUTPUTS];
  for (;;) {
    for (int i = 0; i < WINE_INPUTS; ++i) {
      if (scanf("%f", &row[i]) != 1) return 0;
    }
    const int place = wine_classify(row);
    if (place < 0) return 1;
    wine_predict(row, probabilities);
    printf("%s %.7f\n", wine_labels[place], probabilities[place]);
  }
}
