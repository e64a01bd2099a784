/* Linked with every object of the core library, so that an undefined reference fails the build. */
int main(void)
{
    return 0;
}
